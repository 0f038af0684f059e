"""What a run will do, settled before any weight is loaded."""

from greenroom.plan.plan import Plan
from greenroom.plan.resolve import make_plan

__all__ = ["Plan", "make_plan"]
