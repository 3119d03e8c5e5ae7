"""Detect whether a phenotype is one of the design's variables, possibly under another name.

`CovariateBasis.find_collinear_columns` detects the more general case of a linear combination.
"""

import pandas as pd

from jaxtca.data.covariate_basis import MIN_RESIDUAL_PROPORTION
from jaxtca.data.design import Design
from jaxtca.data.phenotype import Phenotype


def find_recoded_variables(phenotype: Phenotype, design: Design, sheet: pd.DataFrame) -> list[str]:
    """Return the design's variables that equal the phenotype up to units or labels.

    It compares the sheet's columns, since the design may hold a transformation such as log(age).
    """
    used_variables = {name for names in design.variables.values() for name in names}
    return [
        name
        for name in sheet.columns[sheet.columns.isin(used_variables)]
        if name == phenotype.variable or _is_recoded(sheet[name], phenotype)
    ]


def find_phenotype_variable(
    phenotype: Phenotype, design: Design, sheet: pd.DataFrame
) -> str | None:
    """Return the variable that is the phenotype: by name in any coding, or by equal values.

    Any other covariate that determines the phenotype is a confounder, and must not be removed.
    """
    if phenotype.variable is not None:
        return phenotype.variable
    if phenotype.name in sheet.columns and _is_recoded(sheet[phenotype.name], phenotype):
        return phenotype.name
    recoded = find_recoded_variables(phenotype, design, sheet)
    return next((name for name in recoded if _has_same_values(sheet[name], phenotype)), None)


def _is_recoded(column: pd.Series, phenotype: Phenotype) -> bool:
    """Return whether the column is a linear function or a relabelling of the phenotype."""
    columns = phenotype.columns
    column = column.loc[columns.index]
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if columns.shape[1] == 1 and numbers.notna().all():
        return (
            numbers.std() > 0
            and 1 - numbers.corr(columns.iloc[:, 0]) ** 2 < MIN_RESIDUAL_PROPORTION**2
        )
    pairs = columns.set_axis(range(columns.shape[1]), axis=1).assign(level=column).drop_duplicates()
    return len(pairs) == column.nunique() == len(columns.drop_duplicates()) <= columns.shape[1] + 1


def _has_same_values(column: pd.Series, phenotype: Phenotype) -> bool:
    columns = phenotype.columns
    column = column.loc[columns.index]
    if phenotype.reference is None:
        return bool((pd.to_numeric(column, errors="coerce") == columns.iloc[:, 0]).all())
    return set(column.astype(str)) == {phenotype.reference, *columns.columns}
