"""Record layout, memory pools, record containers and batch assembly."""
