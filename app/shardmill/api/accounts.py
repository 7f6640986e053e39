"""Which account is at the other end of a loopback connection. Linux's sock_diag(7) says."""

import ipaddress
import socket
import struct

Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_LOOPBACK_DEVICE = 1
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_QUESTION = struct.Struct("=BBxxI4s16s16sIII")  # inet_diag_req_v2
_ANSWER = struct.Struct("=4x4s56xII")  # inet_diag_msg: the ports, the uid and the inode


def account_of(client: Address, server: Address) -> int | None:
    """The uid that opened the client's socket, or None if it cannot be told."""
    ours, theirs = ipaddress.ip_address(server[0]), ipaddress.ip_address(client[0])
    ports = struct.pack("!HH", client[1], server[1])
    family = socket.AF_INET if theirs.version == 4 else socket.AF_INET6
    place = (ports, theirs.packed, ours.packed, _LOOPBACK_DEVICE, _ANY, _ANY)
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, _ANY, *place)
    header = _HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + question)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # `send` has put it there
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    found, uid, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    # Failing a connection, the kernel names a listener on its port. And a socket that its owner
    # has closed has no inode, and passes for root's.
    return int(uid) if found == ports and inode else None
