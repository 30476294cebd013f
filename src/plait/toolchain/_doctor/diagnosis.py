"""The toolchain's whole diagnosis. `plait doctor` adds the back ends' trials."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from plait.toolchain._doctor.driver import Driver, driver_findings, false_driver_findings, read_driver
from plait.toolchain._doctor.findings import Finding
from plait.toolchain._doctor.libraries import installed_cuda, library_findings
from plait.toolchain._doctor.wheels import cuda_findings, wheel_findings
from plait.toolchain._search.inventory import Inventory


class Diagnosis(NamedTuple):
    findings: list[Finding]
    driver: Driver
    cuda: int | None  # the major of what is installed


def diagnose() -> Diagnosis:
    with ThreadPoolExecutor(1) as pool:  # starting the driver takes up to a second
        starting = pool.submit(read_driver)
        inventory = Inventory()
        cuda = installed_cuda(inventory)
        of_packages = [*cuda_findings(inventory, cuda), *wheel_findings(inventory, cuda)]
        driver = starting.result()
    findings = [
        *false_driver_findings(inventory),
        *driver_findings(driver, cuda),
        *of_packages,
        *library_findings(inventory, cuda, driver.architectures),
    ]
    return Diagnosis(findings, driver, cuda)
