"""Where the driver listens."""

import socket
from contextlib import suppress

import psutil

from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.fields import suggest

LOOPBACK = "127.0.0.1"


def hosts_to_listen_on(config: Config, this_machine_only: bool) -> list[str]:
    """Workers try these in order. With nothing set: the address of the host's name, then those of other interfaces."""
    interfaces = {
        name: [address.address for address in addresses if address.family == socket.AF_INET]
        for name, addresses in psutil.net_if_addrs().items()
    }
    if this_machine_only:
        return [LOOPBACK]
    if config.interface and not interfaces.get(config.interface):
        known = [name for name, addresses in interfaces.items() if addresses]
        raise ConfigError(
            f"{config.origins['interface']}: interface: this machine has no address on {config.interface!r}; "
            f"{suggest(config.interface, known)} (for one that only compute nodes have, set [site] worker_interface)"
        )
    if config.host:
        for host in config.host:
            _check_own(host, config.origins["host"])
        return list(config.host)
    if config.interface:
        return interfaces[config.interface]
    own = [address for addresses in interfaces.values() for address in addresses if not address.startswith("127.")]
    with suppress(OSError):
        named = socket.gethostbyname(socket.gethostname())
        own.sort(key=lambda address: address != named)
    return own or [LOOPBACK]


def _check_own(host: str, origin: str) -> None:
    try:
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"{origin}: host: cannot listen on {host!r} ({error}); give a name or address of this machine, with no port"
        ) from None
