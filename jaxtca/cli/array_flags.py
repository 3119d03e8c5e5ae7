"""The flags for an array's platform and mask, which several commands share."""

from typing import Annotated

from cyclopts import Parameter

from jaxtca.cli.converters import declare_flag

type PlatformFlag = Annotated[
    str,
    declare_flag(
        "NAME",
        help="The array of the IDAT files, such as EPICv2 or 450K, or the manifest file of another "
        "array. auto infers it from the bead addresses.",
    ),
]
type KeepMaskedFlag = Annotated[
    bool, Parameter(help="Also test the unreliable probes that the site table masks.")
]
