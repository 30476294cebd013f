from types import SimpleNamespace

from plait._cli import trials
from plait.toolchain._doctor.findings import INFO, OK, Finding


def test_an_old_cutensornet_is_no_problem(monkeypatch):
    fault = "a product on cuda:0 failed: cutensornet: declined: cuTensorNet 2.6.0 lacks the network functions of 2.9"
    monkeypatch.setattr(trials, "_fault", lambda backend, device: fault if backend == "cutensornet" else None)
    monkeypatch.setattr(trials, "_is_installed", lambda module: True)
    driver = SimpleNamespace(gpus=[SimpleNamespace(architecture=70)], cuda=12020, architectures=[70])
    loaded = [Finding(OK, name, "") for name in ("nvrtc", "cutensornet")]
    findings = trials.backend_findings(SimpleNamespace(driver=driver, cuda=12, findings=loaded), trial=True)
    (finding,) = (each for each in findings if each.component == "cutensornet back end")
    assert finding.severity == INFO and finding.message.startswith("not usable: cuTensorNet 2.6.0 lacks")
