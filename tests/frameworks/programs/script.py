"""Running source code that uses the imported frameworks."""


def run_source(directory, source):
    """Return the global names that `source` defines."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return list(namespace)
