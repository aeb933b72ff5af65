"""Use each public class without initializing it properly. A crash ends this process.

Run as a script. It prints each class before its checks, and "done" at the end.
"""

import contextlib
import copy
import faulthandler
import importlib
import inspect
import pickle

import numpy as np

import tfqueues as tfq

MODULE_NAMES = ("", ".async_", ".data", ".errors", ".observe", ".records", ".remote")
ARGUMENT_LISTS = ((), (None,), (0,), (1,), (0, 0), (0, [0]), (0, 0, 0), (None, None, None))
# Defined by `object`, or valid only when the interpreter calls them.
SKIPPED_NAMES = {*dir(object), "__del__", "__class_getitem__"} - {"__repr__", "__reduce__"}


def get_public_classes():
    classes = []
    for module_name in MODULE_NAMES:
        module = importlib.import_module("tfqueues" + module_name)
        values = [getattr(module, name) for name in getattr(module, "__all__", ())]
        classes += [value for value in values if inspect.isclass(value)]
    return classes


def create_initialized_objects():
    queue = tfq.FIFOQueue(None, "int64", [()])
    return [
        tfq.FIFOQueue(4, "int64", [()]).reserve().__enter__(),
        queue.reserve(),
        iter(queue),
        queue.batches(1),
        tfq.data.Dataset.range(2).__iter__(),
        tfq.async_.wrap(queue).reserve(),
        tfq.async_.wrap(queue).batches(1),
    ]


def use_object(instance):
    """Read each attribute, and call each method with several argument lists."""
    for name in sorted(set(dir(type(instance))) - SKIPPED_NAMES):
        if name.startswith("_") and not name.endswith("__"):
            continue
        for arguments in ARGUMENT_LISTS:
            with contextlib.suppress(Exception):
                result = getattr(instance, name)(*arguments)
                if inspect.iscoroutine(result):
                    with contextlib.closing(result):
                        result.send(None)
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with contextlib.suppress(Exception):
            duplicate(instance)


def use_uninitialized_instances(cls):
    def create_with_failed_init():
        instance = cls.__new__(cls)
        with contextlib.suppress(Exception):
            instance.__init__(*[object()] * 2)
        return instance

    def create_subclass_instance():
        return type("Subclass", (cls,), {"__init__": lambda self: None})()

    for create in (lambda: cls.__new__(cls), create_with_failed_init, create_subclass_instance):
        with contextlib.suppress(Exception):
            use_object(create())


def use_reinitialized_resources():
    """Call `__init__` again with another declaration, then use the closed resource."""
    for cls, first_arguments, second_arguments in (
        (tfq.FIFOQueue, (4, ["int64"] * 3, [()] * 3), (4, "float32", [(600,)])),
        (tfq.Barrier, (["int64"] * 3, [()] * 3), (["float32"], [(600,)])),
        (tfq.StagingArea, (["int64"] * 3,), (["float32"],)),
        (tfq.MapStagingArea, (["int64"] * 3,), (["float32"],)),
        (tfq.ConditionalAccumulator, (np.float32,), (np.float64, (600,))),
        (tfq.SparseConditionalAccumulator, (np.float32,), (np.float64, (600,))),
        (tfq.TensorArray, (np.float32, 2), (np.int8, 600)),
        (tfq.Stack, (4, "int64"), (4, object)),
        (tfq.ReplayBuffer, (4, ["int64"] * 3, [()] * 3), (9, "float32", [(600,)])),
        (tfq.Latest, (), ()),
        (tfq.SampleStore, (4, {"x": (int, ())}, {"a": []}), (4, {"y": (str, ())}, {"b": []})),
    ):
        print(cls, "initialized twice", flush=True)
        resource = cls(*first_arguments)
        with contextlib.suppress(Exception):
            resource.__init__(*second_arguments)
        resource.close()
        use_object(resource)


def main():
    faulthandler.enable()
    faulthandler.dump_traceback_later(60, exit=True)
    returned_classes = [type(instance) for instance in create_initialized_objects()]
    for cls in get_public_classes() + returned_classes:
        print(cls, flush=True)
        use_uninitialized_instances(cls)
    for cls in returned_classes:
        print(cls, "called without arguments", flush=True)
        with contextlib.suppress(Exception):
            use_object(cls())
    use_reinitialized_resources()
    print("done")


if __name__ == "__main__":
    main()
