"""Read matrices and tables from files and objects, and write results.

The entry points are the `*_reader` modules: `open_matrix`, `read_table`, `read_manifest` and
`open_genotypes`. They return a `Matrix`, a DataFrame or `Genotypes`. Each subpackage imports only
those listed after it.

    write/    Atomic, locked outputs: tables, tensors, Zarr stores and archives.
    formats/  A reader for each file format.
    storage/  Chunked access to large files, and temporary copies of them.
    detect/   Inference of the encoding, header, IDs, column roles and value types.
"""
