"""Reports, stall listings, traces and metric exporters for the pipelines of this process."""

from tfqueues.observe._exporters import PrometheusCollector, write_summaries
from tfqueues.observe._readings import Reading
from tfqueues.observe._report import Report, live, report
from tfqueues.observe._stalls import Stall, stall_report, stalls
from tfqueues.observe._trace import draw_trace, trace

__all__ = [
    "PrometheusCollector",
    "Reading",
    "Report",
    "Stall",
    "draw_trace",
    "live",
    "report",
    "stall_report",
    "stalls",
    "trace",
    "write_summaries",
]
