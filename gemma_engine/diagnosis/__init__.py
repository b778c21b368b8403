"""Is the fast path right on this CPU, and what does its precision cost?"""

from gemma_engine.diagnosis.stages import Finding, Report, diagnose

__all__ = ["Finding", "Report", "diagnose"]
