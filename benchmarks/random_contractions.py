"""Seeded contractions of two tensors, of the kinds that people bring."""

import math
import random
from collections.abc import Iterator
from string import ascii_lowercase
from typing import NamedTuple

# Each kind's expressions, and the range of the extent that each group of labels shares.
_CHEMISTRY = {"ijkl": (9, 60), "abcd": (40, 260), "pqrs": (50, 130), "P": (200, 1500)}
_TINY = {"e": (20_000, 3_000_000), "i": (2, 14), "j": (2, 14), "k": (2, 14), "q": (3, 27)}
_ATTENTION = {"b": (1, 40), "h": (3, 20), "g": (2, 7), "qk": (45, 900), "d": (24, 130)}
_ENVIRONMENTS = {"a": (100, 2000), "b": (100, 2000), "c": (100, 2000), "st": (2, 5), "wv": (3, 30), "xyz": (9, 49)}
_FAMILIES = {
    "chemistry": (
        _CHEMISTRY,
        "abcd,ijcd->ijab ikac,kbcj->ijab klij,klab->ijab ijac,bc->ijab ikab,kj->ijab ikcd,akcd->ia ijab,jb->ia "
        "pqrs,pi->iqrs pqrs,rj->pqjs prqs,rs->pq Ppq,qi->Ppi Pia,Pjb->iajb ikcd,jkcd->ij ijab,kc->ijkabc",
    ),
    "tiny matrices": (
        _TINY,
        "eij,ejk->eik eqij,eqjk->eik eij,ekj->eik eij,ej->ei eqi,eqj->eij ije,jke->ike eqij,ej->eqi eji,ejk->eki "
        "qij,ej->eqi eqk,qik->ei",
    ),
    "attention": (
        _ATTENTION,
        "bhqd,bhkd->bhqk bhqk,bkhd->bqhd bqhd,bkhd->bhqk bhqk,bhkd->bhqd bhgd,bkhd->bhgk bkhd,bkhq->bhdq "
        "bhqd,qkd->bhqk bhk,bkhd->bhd",
    ),
    "environments": (
        _ENVIRONMENTS,
        "awb,bsc->awsc awsc,wstv->atvc atvc,atb->bvc asb,btc->astc awb,asc->bwsc axyb,bzc->axyzc "
        "wstv,awcs->avct axby,xyz->azb asb,csb->ac",
    ),
}
KINDS = (*_FAMILIES, "gates")
# A case is long enough to hide the host's time: in its elements, or in its products at 80 to an element.
_WORK = (2e7, 1e8)


class Contraction(NamedTuple):
    kind: str
    subscripts: str
    extents: dict[str, int]

    @property
    def terms(self) -> list[str]:
        return self.subscripts.replace("->", ",").split(",")

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """These are the shapes of the operands, and then of the result."""
        return [tuple(self.extents[label] for label in term) for term in self.terms]

    @property
    def work(self) -> float:
        return max(sum(map(math.prod, self.shapes)), math.prod(self.extents.values()) / 80)

    def __str__(self) -> str:
        return f"{self.subscripts} {' '.join('x'.join(map(str, shape)) for shape in self.shapes[:2])}"


def contractions(seed: int, each_kind: int) -> Iterator[Contraction]:
    for kind in KINDS:
        rng = random.Random(f"{kind} {seed}")
        expressions = _FAMILIES[kind][1].split() if kind in _FAMILIES else [""]
        rng.shuffle(expressions)
        for number in range(each_kind):
            subscripts = expressions[number % len(expressions)]
            while True:
                case = _with_extents(rng, kind, subscripts) if subscripts else _gate(rng)
                if _WORK[0] <= case.work <= _WORK[1]:
                    break
            yield case


def _with_extents(rng: random.Random, kind: str, subscripts: str) -> Contraction:
    extents = {}
    for labels, (low, high) in _FAMILIES[kind][0].items():
        extent = round(low * (high / low) ** rng.random())
        extents |= {label: extent for label in labels if label in subscripts}
    return Contraction(kind, subscripts, extents)


def _gate(rng: random.Random) -> Contraction:
    """Draws a gate on one to three axes of a state of qubits, or of sites with other numbers of levels."""
    levels = rng.choice([(2,), (2,), (3,), (4,), (5,), (2, 3, 4, 5, 7), (6, 7, 8, 9, 10, 11)])
    extents = {label: rng.choice(levels) for label in ascii_lowercase}
    while math.prod(extents.values()) > _WORK[1] / 2:
        extents.popitem()
    state = "".join(extents)
    old = "".join(rng.sample(state, rng.choice([1, 2, 2, 3] if max(levels) < 5 else [1, 2, 2])))
    extents |= {label.upper(): extents[label] for label in old}
    return Contraction(
        "gates", f"{old.upper()}{old},{state}->{state.translate(str.maketrans(old, old.upper()))}", extents
    )
