"""The socket that a server listens on."""

import ipaddress
import socket

from edgecal.runtime.errors import EdgecalError


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_address(host: str, token: str | None) -> None:
    if not token and not is_loopback(host):
        raise EdgecalError(
            f"Other machines could reach {host or 'every address'}, so set a token in EDGECAL_TOKEN."
        )


def listen(host: str, port: int, token: str | None) -> socket.socket:
    """A listening socket. Port 0 takes a free one."""
    check_address(host, token)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise EdgecalError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    # asyncio turns Nagle's delay off only on a socket that names TCP. With it, a kept connection waits 40 ms.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def url_of(host: str, listener: socket.socket) -> str:
    name = f"[{host}]" if ":" in host else host
    return f"http://{name}:{listener.getsockname()[1]}"
