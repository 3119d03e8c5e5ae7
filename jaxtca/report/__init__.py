"""Self-contained HTML reports of results, without scripts or network requests."""

from jaxtca.report.ewas import ewas_report
from jaxtca.report.meqtl import meqtl_report
from jaxtca.report.meta import meta_report
from jaxtca.report.screen import screen_report

__all__ = ["ewas_report", "meqtl_report", "meta_report", "screen_report"]
