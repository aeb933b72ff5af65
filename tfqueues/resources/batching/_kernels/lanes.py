"""The pending requests that can share a batch, and the choice of a batch among them.

A lane has a heap for each length class. A batch starts with the lane's most urgent request, and
grows through that request's class and then through the classes that add the least padding. So no
request waits for longer than the batches of the requests before it. The caller of every method
except `reserve_heap` holds the backlog's lock.
"""

from __future__ import annotations

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues.resources.batching._kernels.formats import (
    RequestFormat,
    RequestToken,
)
from cython.cimports.tfqueues.resources.batching._kernels.lanes import get_work, precedes


@cython.cclass
class RequestHeap:
    """A binary heap of requests by urgency, from which any request can be removed.

    A sorted array is a heap too. While requests arrive and leave in order, the array stays sorted,
    and removing the first only advances `start`.
    """

    def __cinit__(self) -> None:
        self.items, self.is_sorted = [], True

    @cython.cfunc
    def get_token(self, index: cython.Py_ssize_t) -> RequestToken:
        return cython.cast(RequestToken, self.items[self.start + index])

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def push(self, token: RequestToken) -> cython.int:
        if self.is_sorted and self.count:
            self.is_sorted = not precedes(token, self.get_token(self.count - 1))
            if not self.is_sorted or self.start > self.count:
                self.compact()
        if self.start + self.count == len(self.items):
            self.items.append(None)
        self.count += 1
        if self.is_sorted:
            token.heap_index = self.start + self.count - 1
            self.items[token.heap_index] = token
        else:
            self.sift(token, self.count - 1)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def remove(self, token: RequestToken) -> cython.void:
        if self.is_sorted and token.heap_index == self.start:
            self.items[self.start] = None
            self.start, self.count = self.start + 1, self.count - 1
        else:
            self.compact()
            self.is_sorted, self.count = False, self.count - 1
            last: RequestToken = self.get_token(self.count)
            self.items[self.count] = None
            if last is not token:
                self.sift(last, token.heap_index)
        if self.count == 0:
            self.start, self.is_sorted = 0, True

    @cython.cfunc
    @cython.exceptval(check=False)
    def compact(self) -> cython.void:
        """Move the requests to the first slots."""
        for index in range(self.count if self.start else 0):
            token: RequestToken = self.get_token(index)
            self.items[self.start + index] = None
            self.items[index] = token
            token.heap_index = index
        self.start = 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def sift(self, token: RequestToken, index: cython.Py_ssize_t) -> cython.void:
        """Store `token` in the free slot `index`, and restore the heap order."""
        other: RequestToken
        while index:
            other = self.get_token((index - 1) // 2)
            if not precedes(token, other):
                break
            self.items[index] = other
            other.heap_index, index = index, (index - 1) // 2
        while 2 * index + 1 < self.count:
            child: cython.Py_ssize_t = 2 * index + 1
            other = self.get_token(child)
            if child + 1 < self.count and precedes(self.get_token(child + 1), other):
                child += 1
                other = self.get_token(child)
            if not precedes(other, token):
                break
            self.items[index] = other
            other.heap_index, index = index, child
        self.items[index] = token
        token.heap_index = index


@cython.cclass
class RequestLane:
    """The pending requests with one key, format and bucket."""

    def __init__(
        self, key: object, request_format: RequestFormat | None, bucket_index: cython.Py_ssize_t
    ) -> None:
        self.key, self.format, self.bucket_index = key, request_format, bucket_index
        self.heaps = [RequestHeap()]

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_length_class(self, token: RequestToken) -> cython.Py_ssize_t:
        """Return the index of the heap for `token`. Each doubling of the length has 8 classes."""
        if self.format is None or not self.format.is_sorted:
            return 0
        shift: cython.Py_ssize_t = 0
        while token.size >> shift >= 16:
            shift += 1
        return 8 * shift + (token.size >> shift)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def reserve_heap(self, token: RequestToken) -> cython.int:
        """Create the heap for `token`. Called outside the lock."""
        while len(self.heaps) <= self.get_length_class(token):
            self.heaps.append(RequestHeap())
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def add(self, token: RequestToken) -> cython.int:
        cython.cast(RequestHeap, self.heaps[self.get_length_class(token)]).push(token)
        token.lane = self
        if self.count == 0:
            self.oldest_time, self.max_length = INFINITY, 0
        if self.head is None or precedes(token, self.head):
            self.head = token
        self.oldest_time = min(self.oldest_time, token.submitted_at)
        self.max_length = max(self.max_length, token.size)
        self.count += 1
        self.work += get_work(token)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def remove(self, token: RequestToken) -> cython.void:
        """Remove `token`, to which the caller has a reference."""
        cython.cast(RequestHeap, self.heaps[self.get_length_class(token)]).remove(token)
        token.lane = None
        self.count -= 1
        self.work -= get_work(token)
        if token is self.head:
            self.update_head()

    @cython.cfunc
    @cython.exceptval(check=False)
    def update_head(self) -> cython.void:
        self.head = None
        for index in range(len(self.heaps)):
            heap = cython.cast(RequestHeap, self.heaps[index])
            if heap.count and (self.head is None or precedes(heap.get_token(0), self.head)):
                self.head = heap.get_token(0)

    @cython.cfunc
    @cython.exceptval(check=False)
    def update_bounds(self) -> cython.void:
        """Recompute `oldest_time` and `max_length`, unless the lane is full whatever they are."""
        if self.count >= self.format.max_size or self.work >= self.format.max_tokens:
            return
        self.oldest_time, self.max_length = INFINITY, 0
        for heap_index in range(len(self.heaps)):
            heap = cython.cast(RequestHeap, self.heaps[heap_index])
            for index in range(heap.count):
                self.oldest_time = min(self.oldest_time, heap.get_token(index).submitted_at)
                self.max_length = max(self.max_length, heap.get_token(index).size)

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_full(self) -> cython.bint:
        """Return whether one batch could not hold these requests and another."""
        if self.format.concatenates:
            return self.count >= self.format.max_size or self.work >= self.format.max_tokens
        return self.count >= self.format.get_max_rows(self.max_length)

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_work_before(self, token: RequestToken) -> cython.Py_ssize_t:
        work: cython.Py_ssize_t = 0
        for heap_index in range(len(self.heaps)):
            heap = cython.cast(RequestHeap, self.heaps[heap_index])
            for index in range(heap.count):
                if precedes(heap.get_token(index), token):
                    work += get_work(heap.get_token(index))
        return work

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def list_tokens(self, tokens: list) -> cython.int:
        for heap_index in range(len(self.heaps)):
            heap = cython.cast(RequestHeap, self.heaps[heap_index])
            for index in range(heap.count):
                tokens.append(heap.get_token(index))
        return 0

    @cython.cfunc
    def find_neighbor(self, length_class: cython.Py_ssize_t, step: cython.int) -> RequestToken:
        """Return the head of the first nonempty heap from `length_class` on, or None."""
        while 0 <= length_class < len(self.heaps):
            heap = cython.cast(RequestHeap, self.heaps[length_class])
            if heap.count:
                return heap.get_token(0)
            length_class += step
        return None

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def pop_batch(
        self,
        tokens: list,
        expired: list,
        max_count: cython.Py_ssize_t,
        max_work: cython.Py_ssize_t,
        expiry: cython.double,
    ) -> cython.int:
        """Move a batch to `tokens`, and requests with deadlines before `expiry` to `expired`.

        After a `MemoryError`, every request is in the lane or in one of the lists.
        """
        request_format: RequestFormat = self.format
        count: cython.Py_ssize_t = 0
        work: cython.Py_ssize_t = 0
        useful_tokens: cython.Py_ssize_t = 0
        max_length: cython.Py_ssize_t = 0
        first_class: cython.Py_ssize_t = 0
        accepts_longer: cython.bint = True
        token: RequestToken
        while self.count and count < max_count:
            if count == 0 or not request_format.is_sorted:
                token = self.head
                first_class = self.get_length_class(token)
            else:
                token = self.find_neighbor(first_class, -1)
                longer = self.find_neighbor(first_class + 1, 1) if accepts_longer else None
                if token is None or (
                    longer is not None
                    and self.get_length_class(token) != first_class
                    and (longer.size - max_length) * count < max_length - token.size
                ):
                    token = longer
                if token is None:
                    break
            if token.deadline < expiry:
                expired.append(token)
                self.remove(token)
                continue
            length: cython.Py_ssize_t = max(max_length, token.size)
            own_length: cython.Py_ssize_t = request_format.get_padded_length(token.size)
            if request_format.concatenates:
                fits: cython.bint = useful_tokens + own_length <= request_format.max_tokens
            else:
                padding: cython.Py_ssize_t = (
                    request_format.get_padded_length(length) * (count + 1)
                    - useful_tokens
                    - own_length
                )
                fits = (
                    count < request_format.get_max_rows(length)
                    and padding <= request_format.max_padding
                )
            if count and not (fits and work + get_work(token) <= max_work):
                if self.get_length_class(token) <= first_class:
                    break
                accepts_longer = False
                continue
            tokens.append(token)
            self.remove(token)
            count, max_length = count + 1, length
            work += get_work(token)
            useful_tokens += own_length
        return 0
