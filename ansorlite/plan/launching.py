"""How a launch is made, beyond what its kernel says. Tuning decides each flag inside the network.

A flag's name is its key in logs and saved models. To add one, list it here, honour it in
`runtime/launches.py`, and give it a contest in `search/in_network.py`.
"""

from __future__ import annotations

from typing import NamedTuple


class LaunchFlags(NamedTuple):
    #: An occupancy cap, should the kernel start early under PDL. See `occupancy_cap.py`.
    spaced: bool = False


PLAIN = LaunchFlags()
#: What does best where nothing has been timed inside the network.
UNTUNED = LaunchFlags(spaced=True)
