"""Throughput benchmarks. See docs/performance.md."""
