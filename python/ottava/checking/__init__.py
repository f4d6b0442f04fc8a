"""Checks of a running model, and of a machine."""

from ottava.checking.report import OperandReport, ProductReport, Report
from ottava.checking.session import Check, CheckError, check

__all__ = ["Check", "CheckError", "OperandReport", "ProductReport", "Report", "check"]
