"""`check`, which compares a running model's FP8 work with a reference, and its report."""

from ottava.checking.report import OperandReport, ProductReport, Report
from ottava.checking.session import Check, CheckError, check

__all__ = ["Check", "CheckError", "OperandReport", "ProductReport", "Report", "check"]
