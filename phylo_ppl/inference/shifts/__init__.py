"""The sampler's move for `RateShifts` sites. Importing this registers it."""

from phylo_ppl.inference.shifts.move import ShiftMove

__all__ = ["ShiftMove"]
