"""The store and compiled methods of `ConditionalAccumulator`."""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.cpython.tuple import PyTuple_New, PyTuple_SET_ITEM
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.layout import TreeLayout
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.resources.accumulators._kernels.arithmetic import (
    Precision,
    add_to_sum_vectorized,
    allocate_pooled_array,
    as_contiguous,
    cast_sum,
    divide_sum_vectorized,
    get_precision,
    get_sum_dtype,
    start_sum,
)
from cython.cimports.tfqueues.resources.accumulators._kernels.store import (
    AccumulatorCore,
    AccumulatorStore,
)

from tfqueues._specs.element import ElementSpec
from tfqueues.errors import InvalidArgumentError

cnp.import_array()


@cython.final
@cython.cclass
class ComponentSum:
    """The sum of one component of the gradients."""

    column: Column
    precision: Precision
    total: cnp.ndarray
    size: cython.Py_ssize_t

    def __init__(self, column: Column) -> None:
        self.column = column
        self.precision = get_precision(column.dtype)

    @cython.cfunc
    def allocate_like(self, template: cnp.ndarray) -> cnp.ndarray:
        """Return an uninitialized array with the shape of `template` and the dtype of the sum."""
        rank: cython.int = cnp.PyArray_NDIM(template)
        dtype: cnp.dtype = get_sum_dtype(self.precision)
        return allocate_pooled_array(
            self.column.batch_pool, dtype, rank, cnp.PyArray_DIMS(template)
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare_sum(self, terms: cnp.ndarray, is_first: cython.bint) -> cython.int:
        """Allocate the sum for the first gradient, or check the shape of a later one."""
        if is_first:
            self.total = self.allocate_like(terms)
            self.size = cnp.PyArray_SIZE(terms)
        elif not cnp.PyArray_SAMESHAPE(self.total, terms):
            expected, actual = cython.cast(object, self.total), cython.cast(object, terms)
            raise InvalidArgumentError(
                self.column.component.format_error(
                    f"expected the shape {list(expected.shape)} of the accumulated gradients, "
                    f"got {list(actual.shape)}"
                )
            )
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def add_terms(self, terms: cnp.ndarray, is_first: cython.bint) -> cython.void:
        total: cython.p_char = cnp.PyArray_BYTES(self.total)
        source: cython.p_char = cnp.PyArray_BYTES(terms)
        thread_state: cython.p_void = release_gil_if_large(self.size * self.column.itemsize)
        if is_first:
            start_sum(self.precision, total, source, self.size)
        else:
            add_to_sum_vectorized(self.precision, total, source, self.size)
        reacquire_gil(thread_state)

    @cython.cfunc
    def get_quotient(self, divisor: cython.Py_ssize_t, in_place: cython.bint) -> object:
        """Return the sum divided by `divisor`, in the declared dtype."""
        result: cnp.ndarray = self.total
        if divisor > 1:
            if not in_place:
                result = self.allocate_like(self.total)
            target: cython.p_char = cnp.PyArray_BYTES(result)
            total: cython.p_char = cnp.PyArray_BYTES(self.total)
            thread_state: cython.p_void = release_gil_if_large(self.size * self.column.itemsize)
            divide_sum_vectorized(self.precision, target, total, self.size, divisor)
            reacquire_gil(thread_state)
        result = cast_sum(result, self.column.dtype)
        return result if cnp.PyArray_NDIM(result) else result[()]


@cython.final
@cython.cclass
class DenseAccumulatorStore(AccumulatorStore):
    """The sum of dense gradients, each of which is an array or a nested structure of arrays."""

    tree: TreeLayout
    component_sums: tuple

    def __init__(self, spec: ElementSpec, is_mean: bool) -> None:
        AccumulatorStore.__init__(self, spec.display_name, is_mean)
        self.tree = TreeLayout(spec.structure, spec.display_name)
        component_sums: list = []
        for component in spec.components:
            component_sums.append(ComponentSum(Column(component, None, 1, self.lock)))
        self.component_sums = tuple(component_sums)

    @cython.cfunc
    def convert_gradient(self, grad: object) -> tuple:
        """Validate `grad`, and return its leaves as contiguous arrays."""
        # Unlike the single component of a queue, a single gradient may be a list of numbers.
        if self.tree.container is None:
            column: Column = cython.cast(ComponentSum, self.component_sums[0]).column
            return (as_contiguous(column.as_array(grad)),)
        values: tuple = self.tree.flatten(grad)
        arrays: tuple = PyTuple_New(len(values))
        for index in range(len(values)):
            column = cython.cast(ComponentSum, self.component_sums[index]).column
            array = as_contiguous(column.as_array(values[index]))
            Py_INCREF(array)
            PyTuple_SET_ITEM(arrays, index, array)
        return arrays

    @cython.cfunc
    @cython.exceptval(-1)
    def add_gradient(self, gradient: tuple) -> cython.int:
        is_first: cython.bint = self.count == 0
        for index in range(len(gradient)):
            terms: cnp.ndarray = cython.cast(cnp.ndarray, gradient[index])
            cython.cast(ComponentSum, self.component_sums[index]).prepare_sum(terms, is_first)
        for index in range(len(gradient)):
            terms = cython.cast(cnp.ndarray, gradient[index])
            cython.cast(ComponentSum, self.component_sums[index]).add_terms(terms, is_first)
        return 0

    @cython.cfunc
    def reduce_sum(self, result_type: object) -> object:
        divisor: cython.Py_ssize_t = self.count if self.is_mean else 1
        if self.tree.container is None:
            component_sum: ComponentSum = self.component_sums[0]
            # The sum may be overwritten only if no allocation, which could fail, follows.
            is_last_step = (
                component_sum.column.itemsize > 2 and cnp.PyArray_NDIM(component_sum.total) > 0
            )
            return component_sum.get_quotient(divisor, is_last_step)
        results: list = []
        for component_sum in self.component_sums:
            results.append(cython.cast(ComponentSum, component_sum).get_quotient(divisor, False))
        return self.tree.build(results)

    @cython.cfunc
    def copy_sum(self) -> list:
        totals: list = []
        for component_sum in self.component_sums:
            totals.append(cython.cast(ComponentSum, component_sum).total.copy())
        return totals

    @cython.cfunc
    @cython.exceptval(-1)
    def restore_sum(self, arrays: list) -> cython.int:
        component_sum: ComponentSum
        totals: list = []
        for component_sum, array in zip(self.component_sums, arrays, strict=True):
            totals.append(np.array(array, get_sum_dtype(component_sum.precision), order="C"))
            if not component_sum.column.matches_shape(totals[len(totals) - 1], 0):
                raise ValueError(f"a saved sum has the invalid shape {list(np.shape(array))}")
        for index in range(len(totals)):
            component_sum = self.component_sums[index]
            component_sum.total = totals[index]
            component_sum.size = cnp.PyArray_SIZE(component_sum.total)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def detach_sum(self) -> cython.void:
        for index in range(len(self.component_sums)):
            cython.cast(ComponentSum, self.component_sums[index]).total = None

    @cython.cfunc
    @cython.exceptval(-1)
    def free_memory(self) -> cython.int:
        component_sum: ComponentSum
        for component_sum in self.component_sums:
            component_sum.column.retire()
        return 0


@cython.cclass
class DenseAccumulatorCore(AccumulatorCore):
    """The compiled methods of `ConditionalAccumulator`."""

    def apply_grad(self, grad: object, local_step: object = None, timeout: object = None) -> object:
        """Add a gradient, unless it is stale. If this raises, nothing was added.

        Args:
            grad: An array-like value, or a nested structure if the accumulator was made by `like`.
            local_step: The step at which the gradient was computed. The gradient is dropped if this
                is less than `global_step`. None is never stale.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait. The call
                waits only while another call has access to the sum.

        Returns:
            True if the gradient was added, and False if it was dropped as stale.

        Raises:
            InvalidArgumentError: `grad` does not match the declared structure or shapes, or the
                shape of the gradients in the current sum.
            TypeError: `grad` cannot be converted to the declared dtype.
            DeadlineExceededError: `timeout` expired.
            CancelledError: The accumulator is closed.
        """
        store: DenseAccumulatorStore = cython.cast(
            DenseAccumulatorStore, self.get_store(), typecheck=True
        )
        return store.apply_gradient(store.convert_gradient(grad), local_step, timeout)

    def _restore_take(
        self, result: object, _serial: object, num_required: object, timeout: object = None
    ) -> None:
        store = cython.cast(DenseAccumulatorStore, self.get_store())
        cython.cast(object, store).undo_take(store.convert_gradient(result), num_required)

    def take_grad(self, num_required: object, timeout: object = None) -> object:
        """Wait for `num_required` gradients, and return their mean or sum.

        The call resets the sum and increments `global_step`. If it raises, nothing has changed.

        Args:
            num_required: Minimum number of gradients to wait for. All accumulated gradients are
                reduced, even if there are more.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            The mean or sum, with the structure and dtypes of a gradient.

        Raises:
            InvalidArgumentError: `num_required` is less than 1.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The accumulator is closed and has too few gradients.
            ProducerError: The accumulator has failed and has too few gradients.
        """
        return self.get_store().take_result(num_required, None, timeout)
