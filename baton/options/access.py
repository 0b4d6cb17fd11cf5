"""Flags for the network, access and logs."""

from dataclasses import dataclass

from adapter.auth import MIN_SECRET_LENGTH, is_loopback
from baton.options.flags import flag
from node.logs import Format, Level, LogSettings
from node.settings import StartupError


@dataclass
class Access:
    """Network and access"""

    host: str = flag("127.0.0.1", "The address to bind. 0.0.0.0 is every interface.")
    api_key: str | None = flag(None, "The key that clients must send. A node shows it to a router that has no secret.")
    cluster_secret: str | None = flag(None, "Authenticates and encrypts all traffic between ranks and routers.")
    insecure: bool = flag(False, "Accept ranks and pollers from other hosts without a cluster secret.")
    grace_period: float = flag(30.0, "Seconds that open requests get after SIGTERM.", min=0)
    log_level: Level = flag("info", "The least severe messages to show.", case_sensitive=False)
    log_format: Format = flag("text", "json gives one object a line, from every process.", case_sensitive=False)

    def __post_init__(self) -> None:
        # A value that was read from a file, or from a Kubernetes Secret, often ends in a newline.
        self.host = self.host.strip().strip("[]")
        self.api_key = self.api_key and self.api_key.strip()
        self.cluster_secret = self.cluster_secret and self.cluster_secret.strip()
        if self.api_key == "":
            raise StartupError("--api-key is empty. Give a key, or leave the flag out.")
        if self.cluster_secret is not None and len(self.cluster_secret) < MIN_SECRET_LENGTH:
            raise StartupError(
                f"--cluster-secret needs {MIN_SECRET_LENGTH} characters or more: `openssl rand -hex 32`."
            )

    @property
    def logs(self) -> LogSettings:
        return LogSettings(self.log_level, self.log_format)

    @property
    def exposed(self) -> bool:
        """Whether other hosts could reach an unguarded socket on `host`, and nobody has said that they may."""
        try:
            return not (is_loopback(self.host) or self.cluster_secret or self.insecure)
        except (OSError, UnicodeError):
            raise StartupError(f"--host {self.host!r} is neither an address nor a known name.") from None
