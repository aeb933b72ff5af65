"""Records every packet of a Ray cluster that uses TLS, and checks that no element is readable.

Run it in a new network namespace, whose loopback interface then carries no other traffic:

    unshare -rn python -m remote.tls_capture
"""

import fcntl
import secrets
import socket
import struct
import threading

import numpy as np
from support.ray_cluster import get_node_options, start_loopback_cluster
from support.tcp_faults import share_over_tcp
from support.waiting import wait_until

import tfqueues as tfq

# From linux/if_ether.h, linux/sockios.h, linux/if.h and linux/if_packet.h.
ETH_P_IP, SIOCSIFFLAGS, IFF_UP, SOL_PACKET, PACKET_STATISTICS = 0x0800, 0x8914, 1, 263, 6
# Ray sends the first size inside a call, and the second through its object store.
ELEMENT_SIZES = 64, 1 << 20


class PacketRecorder:
    def __init__(self):
        self.packets = []
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        fcntl.ioctl(self._socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 20)
        self._socket.bind(("lo", ETH_P_IP))
        threading.Thread(target=self._record_packets, daemon=True).start()

    def _record_packets(self):
        while True:
            self.packets.append(self._socket.recv(1 << 17))

    def contains(self, data):
        return any(data in packet for packet in self.packets)

    def count_dropped_packets(self):
        return struct.unpack("II", self._socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))[1]


def transfer_elements(queue, marker):
    """Send elements that repeat `marker` in both directions, by each kind of call."""
    for size in ELEMENT_SIZES:
        element = np.frombuffer(marker * (size // len(marker)), np.uint8)
        queue.enqueue(element)
        with queue.writer() as writer:
            writer.enqueue(element)
        assert (queue.dequeue_many(2) == element).all()


def main():
    recorder = PacketRecorder()
    marker, clear_marker = secrets.token_bytes(16), secrets.token_bytes(16)
    with start_loopback_cluster(uses_tls=True):
        options = get_node_options("far")
        queue = tfq.remote.on_ray(tfq.PaddingFIFOQueue, 4, "uint8", [(None,)], ray_options=options)
        transfer_elements(queue, marker)
        assert "through Ray, as the cluster uses TLS" in str(tfq.observe.report())
        workers = tfq.remote.RayWorkers(**options)
        source = [np.frombuffer(marker * 4, np.uint8)]
        with tfq.feed(queue, source, np.copy, processes=workers):
            assert queue.dequeue().tobytes() == marker * 4
        # The control: the same elements over plain TCP are found in the recording.
        transfer_elements(share_over_tcp(tfq.FIFOQueue(4, "uint8")), clear_marker)
        wait_until(lambda: recorder.contains(clear_marker))
    assert not recorder.contains(marker)
    assert not recorder.contains(queue._token.encode())
    byte_count = sum(map(len, recorder.packets))
    print(f"{byte_count:,} bytes recorded, {recorder.count_dropped_packets()} packets dropped")


if __name__ == "__main__":
    main()
