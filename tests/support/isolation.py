"""Keeping Ray and cloud clients, which probe the network if left alone, to loopback."""

import subprocess


def isolation():
    """What to put before a command to give it a network namespace. Empty where none can be made."""
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []
