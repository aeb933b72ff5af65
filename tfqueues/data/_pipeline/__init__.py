"""The interfaces and mechanisms that all dataset stages share."""
