"""A format whose library is not installed gives an error that names the library."""

import sys

import pytest

from jaxtca import InputError, open_matrix
from jaxtca.io.genotype_reader import open_genotypes


def test_h5ad_without_anndata(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    (tmp_path / "betas.h5ad").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(InputError, match=r"betas\.h5ad.*requires anndata.*h5py.*Python 3\.14"):
        open_matrix(tmp_path / "betas.h5ad")


def test_vcf_without_cyvcf2(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cyvcf2", None)
    (tmp_path / "calls.vcf").write_text("##fileformat=VCFv4.2\n")
    with pytest.raises(InputError, match=r"calls\.vcf.*requires cyvcf2.*`genotypes` extra"):
        open_genotypes(tmp_path / "calls.vcf", None, None)
