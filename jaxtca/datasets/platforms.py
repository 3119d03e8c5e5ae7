"""The Infinium methylation arrays, and their annotation files (Zhou, Laird and Shen 2017)."""

import re
from typing import NamedTuple

_CURRENT = "zhou-lab/InfiniumAnnotation/e91f9e992cc60f2f52f15c564e359ac6718d4cfd"
_V1 = "zhou-lab/InfiniumAnnotationV1/7f5f2d43fc3e53cc29df793ea3f3e847b38cfc5d/Anno"


class PinnedFile(NamedTuple):
    """The arguments of `fetch_file`."""

    url_path: str
    checksum: str


class Platform(NamedTuple):
    """An array and its files.

    Attributes:
        name: Its name in results.
        aliases: Its other common names.
        bead_count: The approximate number of bead types in an IDAT file, which varies by revision.
        genome: The default build, which is that of `coordinates`.
        addresses: Each probe's bead addresses and colour channel.
        coordinates: Positions without IDs, in the row order of `addresses`.
        genes: Positions and genes, by build.
        mask: The recommended mask, which does not depend on the build.
    """

    name: str
    aliases: tuple[str, ...]
    bead_count: int
    genome: str
    addresses: PinnedFile
    coordinates: PinnedFile
    genes: dict[str, PinnedFile]
    mask: PinnedFile | None


PLATFORMS = (
    Platform(
        name="EPICv2",
        aliases=("EPIC2", "EPICv2.0", "935K"),
        bead_count=1_105_000,
        genome="hg38",
        addresses=PinnedFile(
            f"{_CURRENT}/EPICv2/EPICv2.ordering.tsv.gz",
            "52f8c45dc9d90c59367e020489a295b4b0c4f434e20930c44fe6cc079ba2de7d",
        ),
        coordinates=PinnedFile(
            f"{_CURRENT}/EPICv2/EPICv2.hg38.coord.tsv.gz",
            "6c2213eff46a14a1cb414f60b2f12ec25bfce949c2419498a919c316aa9be12e",
        ),
        genes={
            "hg19": PinnedFile(
                f"{_V1}/EPICv2/EPICv2.hg19.manifest.gencode.v26lift37.tsv.gz",
                "18be2a2770e0dd5a72292ea4da50402d6755a6d9",
            ),
            "hg38": PinnedFile(
                f"{_V1}/EPICv2/EPICv2.hg38.manifest.gencode.v41.tsv.gz",
                "dbec7e188da4add9a0341d8c8d04c3f9b4300b77",
            ),
        },
        mask=PinnedFile(
            f"{_V1}/EPICv2/EPICv2.hg38.mask.tsv.gz",
            "bb22288b568bfba11ed26a034431e9c52b8fb795a7c0b429c397facbd90c390f",
        ),
    ),
    Platform(
        name="EPIC",
        aliases=("EPICv1", "850K"),
        bead_count=1_052_000,
        genome="hg38",
        addresses=PinnedFile(
            f"{_CURRENT}/EPIC/EPIC.ordering.tsv.gz",
            "a55f9587ec0228406bb731a56bebb54bbde7f898d53c2afcfdd50b1b3e950d01",
        ),
        coordinates=PinnedFile(
            f"{_CURRENT}/EPIC/EPIC.hg38.coord.tsv.gz",
            "08904e7dd06f0df739951eec6b672723021f2a25d704ead436145eff650703e7",
        ),
        genes={
            "hg19": PinnedFile(
                f"{_V1}/EPIC/EPIC.hg19.manifest.gencode.v26lift37.tsv.gz",
                "32c10b9550495c2575f6c4639c9eca2c1486093c",
            ),
            "hg38": PinnedFile(
                f"{_V1}/EPIC/EPIC.hg38.manifest.gencode.v36.tsv.gz",
                "d1c6cc1506037df031839b40b6c09a23c7813f85",
            ),
        },
        mask=PinnedFile(
            f"{_V1}/EPIC/EPIC.hg38.mask.tsv.gz",
            "79ec581cf9d74d946b76b20d56151cf8ef6dbdf593122d8f5f29642513e33ad0",
        ),
    ),
    Platform(
        name="HM450",
        aliases=("450K", "HM450K"),
        bead_count=622_000,
        genome="hg38",
        addresses=PinnedFile(
            f"{_CURRENT}/HM450/HM450.ordering.tsv.gz",
            "e5106a34e970f61b36fc70661239c4a1176c816f13af6a5dde61db9b2af9ae44",
        ),
        coordinates=PinnedFile(
            f"{_CURRENT}/HM450/HM450.hg38.coord.tsv.gz",
            "bedd968a41a2f287e18d94c86f34d46fd640086bd3c43639bd0a878ea64f3a40",
        ),
        genes={
            "hg19": PinnedFile(
                f"{_V1}/HM450/HM450.hg19.manifest.gencode.v26lift37.tsv.gz",
                "2c5547059379b5e70d3836e48c00a4f9a5755809",
            ),
            "hg38": PinnedFile(
                f"{_V1}/HM450/HM450.hg38.manifest.gencode.v36.tsv.gz",
                "d998d91dbf2be19cde678ad72d411fb977dafacb",
            ),
        },
        mask=PinnedFile(
            f"{_V1}/HM450/archive/202209/HM450.hg38.mask.tsv.gz",
            "5a02fa845578a0947ef1a80262d8514092f9c7690e37da0bc31b00f8f908e69d",
        ),
    ),
    Platform(
        name="MSA",
        aliases=(),
        bead_count=384_000,
        genome="hg38",
        addresses=PinnedFile(
            f"{_CURRENT}/MSA/MSA.ordering.tsv.gz",
            "f89fa5ff525b4fd08b9c24303eabf8dc697fadbd4f35a1b606d19e4fb2199b2c",
        ),
        coordinates=PinnedFile(
            f"{_CURRENT}/MSA/MSA.hg38.coord.tsv.gz",
            "08f4c9a307cbbc271007c6d1318435df9877d04cd46a3f9a8e2c80d6529227fc",
        ),
        genes={
            "hg38": PinnedFile(
                f"{_V1}/MSA/MSA.hg38.manifest.gencode.v41.tsv.gz",
                "547c7874234fb949222288cf0fbe6f177fdbd822",
            )
        },
        mask=PinnedFile(
            f"{_V1}/MSA/MSA.hg38.mask.tsv.gz",
            "82582c4650cf926a0c25e67b2936384ce9466e83de7d70690eea7a80803bda7d",
        ),
    ),
    Platform(
        name="MM285",
        aliases=("mouse",),
        bead_count=362_000,
        genome="mm10",
        addresses=PinnedFile(
            f"{_CURRENT}/MM285/MM285.ordering.tsv.gz",
            "6d199c9f5363ed00536f77165847f76bfe3ff7aac4fef1b409a4754f54dc1a6d",
        ),
        coordinates=PinnedFile(
            f"{_CURRENT}/MM285/MM285.mm10.coord.tsv.gz",
            "5e47aa327e69cdb7b360c975b7b9ddb38fa5c31059c30aabbb882370f298b4fa",
        ),
        genes={
            "mm10": PinnedFile(
                f"{_V1}/MM285/MM285.mm10.manifest.gencode.vM25.tsv.gz",
                "b78e4a9ed344734788625e05eb1384727a6cd158",
            )
        },
        mask=PinnedFile(
            f"{_V1}/MM285/MM285.mm10.mask.tsv.gz",
            "cacd4f66f72bb7fc00b2f4eddd17f4cb0bd88f42dc1c9063e29febbed0913ac6",
        ),
    ),
    Platform(
        name="HM27",
        aliases=("27K", "HM27K"),
        bead_count=55_300,
        genome="hg38",
        addresses=PinnedFile(
            f"{_CURRENT}/HM27/HM27.ordering.tsv.gz",
            "5efacd18ea2d68fcaea11be183c2b3ea8eee22b5253ded032cb4799ee2c5e1b3",
        ),
        coordinates=PinnedFile(
            f"{_CURRENT}/HM27/HM27.hg38.coord.tsv.gz",
            "c3a722258116011af07e35e072c97676236df8d53eb73d54c89bc092c8f13f9f",
        ),
        genes={
            "hg19": PinnedFile(
                f"{_V1}/HM27/HM27.hg19.manifest.gencode.v26lift37.tsv.gz",
                "89f998806ced1fc349218cc19b50e67eb92eb6ccac4dd94d673799f73ef94fcf",
            ),
            "hg38": PinnedFile(
                f"{_V1}/HM27/HM27.hg38.manifest.gencode.v36.tsv.gz",
                "ba2ede9ddff9e5b037f0a6580a22f749168a1f9f058fe6b5e5837dadc45c30b8",
            ),
        },
        mask=PinnedFile(
            f"{_V1}/HM27/archive/202209/HM27.hg38.mask.tsv.gz",
            "28b43deca78992153b2dd4d5766d67442d41ce4f5a3df640f8589bd7baf6f1cd",
        ),
    ),
    Platform(
        name="Mammal40",
        aliases=(),
        bead_count=41_000,
        genome="hg38",
        addresses=PinnedFile(
            f"{_CURRENT}/Mammal40/Mammal40.ordering.tsv.gz",
            "45a6133ddc4aa2201d40d4b56257f860e22187c17d8511d9ac2ab417e2d60a77",
        ),
        coordinates=PinnedFile(
            f"{_CURRENT}/Mammal40/Mammal40.hg38.coord.tsv.gz",
            "f423afb64542256a4693f67ef9b5c36342354ec34e92aec001b493ffd9a1d8a7",
        ),
        genes={},
        mask=None,
    ),
)
PLATFORM_NAMES = ", ".join(platform.name for platform in PLATFORMS)


def find_platform(name: object) -> Platform | None:
    """Return the platform with this name or alias, ignoring letter case and separators."""
    for platform in PLATFORMS:
        if _normalize_name(name) in map(_normalize_name, (platform.name, *platform.aliases)):
            return platform
    return None


def _normalize_name(name: object) -> str:
    return re.sub(r"[ _-]", "", str(name)).casefold()
