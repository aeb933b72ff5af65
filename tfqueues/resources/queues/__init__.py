"""FIFO, padding, priority and shuffle queues."""
