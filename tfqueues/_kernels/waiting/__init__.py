"""The wait protocol that every resource shares."""
