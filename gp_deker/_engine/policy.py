"""Which runner evaluates a matrix."""

from typing import Literal

from .._recursions.interface import Recursion, Runner, run_eagerly

Evaluation = Literal["auto", "eager"]


def choose_runner(evaluation: Evaluation, recursion: Recursion, entries: int) -> Runner:
    return run_eagerly
