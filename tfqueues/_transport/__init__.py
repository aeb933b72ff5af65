"""Transfer of values and exceptions between the processes of one machine."""
