"""The methods of `Dataset`, as one base class for each topic.

`Dataset` is defined after its base classes, so their methods refer to it by its lazy export,
`data.Dataset`.
"""
