"""Encode covariates as numeric columns, by formulas over the sample sheet."""

import ast
import keyword
import re
import warnings
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor
from formulaic.utils.code import sanitize_variable_names

from jaxtca.data.lookup import find_column
from jaxtca.data.sample_sheet.variables import prepare_for_encoding
from jaxtca.errors import InputError
from jaxtca.messages import format_name_list

# formulaic evaluates a term as Python, and a saved model holds its formulas, hence this allowlist.
_ALLOWED_FUNCTIONS = frozenset(
    {"C", "I", "center", "scale", "poly", "bs", "cr", "log", "log2", "log10", "exp"}
    | {"np.log", "np.log1p", "np.log2", "np.log10", "np.exp", "np.sqrt", "np.abs"}
    | {"contr.treatment", "contr.sum"}
)
_ALLOWED_SYNTAX = (
    *(ast.Constant, ast.List, ast.keyword, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)
# Quoted text, or else a name that is not called.
_QUOTED_OR_NAME = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|(?<![\w.])([^\W\d][\w.]*+)(?!\s*\()""")


class EncodedCovariates(NamedTuple):
    """Samples × numeric columns, and for each the sheet's variables that it is made from."""

    columns: pd.DataFrame
    variables: dict[str, list[str]]


class CovariateFormula:
    """A formula whose names are resolved against the columns of a sheet.

    Attributes:
        terms: Pieces of a formula, each of which may also be the plain name of a column.
        variables: The sheet's columns that the formula reads.
        transformed: The variables that occur inside a function or arithmetic.
        categorical: The variables that occur inside C().
    """

    def __init__(self, terms: Iterable[str], sheet: pd.DataFrame) -> None:
        self.terms = [term for term in terms if term.strip()]
        text = " + ".join(["1", *(_quote_names(term, sheet.columns) for term in self.terms)])
        try:
            self._formula = Formula(text)
            if "~" in re.sub("`[^`]*`", "", text):
                raise SyntaxError("write only the right-hand side, without '~'")
            factors = [factor for term in self._formula for factor in term.factors]
            self._names = {factor.expr: _find_column_names(factor) for factor in factors}
        except (FormulaicError, SyntaxError, TypeError, AttributeError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"Cannot read the formula {text[4:]!r}: {cause}") from error
        # From the formula's spelling of a name to the sheet's.
        self._columns = {
            name: str(find_column(sheet, name, "covariate").name)
            for variable_names in self._names.values()
            for name in variable_names
        }
        computed_factors = [factor for factor in factors if factor.eval_method.value == "python"]
        self.variables = list(dict.fromkeys(self._columns.values()))
        self.transformed = self._find_variables(computed_factors)
        self.categorical = self._find_variables(
            f for f in computed_factors if f.expr.startswith("C(")
        )

    def _find_variables(self, factors: Iterable[Factor]) -> list[str]:
        return [self._columns[name] for factor in factors for name in self._names[factor.expr]]

    def with_categories(
        self, variables: Collection[str], sheet: pd.DataFrame
    ) -> "CovariateFormula":
        """Return the formula with each of these variables wrapped in C()."""
        if not set(variables) & set(self.variables):
            return self

        def format_factor(factor: Factor) -> str:
            if factor.eval_method.value != "lookup":
                is_call = re.fullmatch(r"[\w.]+(\([^()]*\))?", factor.expr)
                return factor.expr if is_call else f"{{{factor.expr}}}"
            name = _format_identifier(factor.expr)
            return f"C({name})" if self._columns[factor.expr] in variables else name

        terms = [":".join(map(format_factor, term.factors)) for term in self._formula]
        return CovariateFormula([term for term in terms if term != "1"], sheet)

    def encode(self, sheet: pd.DataFrame, new: pd.DataFrame | None = None) -> EncodedCovariates:
        """Evaluate the formula on a sheet without missing values.

        With `new`, the columns are for its samples, with the levels and centring of `sheet`.
        """
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("error", DataMismatchWarning)
                spec = ModelSpec(formula=self._formula, na_action="ignore", output="numpy")
                values = spec.get_model_matrix(self._build_formula_data(sheet), context={})
                spec = values.model_spec
                if new is not None:
                    values = spec.get_model_matrix(self._build_formula_data(new), context={})
        except (FormulaicError, DataMismatchWarning) as error:
            raise InputError(f"Cannot evaluate {' + '.join(self.terms)!r}: {error}") from error
        variables = {
            column: self._find_variables(row.term.factors)
            for row in spec.structure
            for column in row.columns
        }
        variables = {
            column: variable_names for column, variable_names in variables.items() if variable_names
        }
        index = (sheet if new is None else new).index
        table = pd.DataFrame(np.asarray(values, float), index, list(spec.column_names))
        columns = table[list(variables)]
        is_finite = np.isfinite(columns)
        if len(invalid_columns := columns.columns[~is_finite.all()]):
            samples = index[~is_finite[invalid_columns[0]]]
            raise InputError(
                f"The covariate {invalid_columns[0]!r} is not finite for "
                f"{format_name_list(samples)}."
            )
        return EncodedCovariates(columns, variables)

    def _build_formula_data(self, sheet: pd.DataFrame) -> pd.DataFrame:
        columns = {
            name: prepare_for_encoding(
                find_column(sheet, column, "covariate"), column in self.categorical
            )
            for name, column in self._columns.items()
        }
        return pd.DataFrame(columns, index=sheet.index)


def _format_identifier(name: str) -> str:
    """Format a column name as an identifier. Backticks cannot escape keywords like `class`."""
    if keyword.iskeyword(name):
        return name.upper()
    return name if name.isidentifier() else f"`{name}`"


def _quote_names(term: str, columns: pd.Index) -> str:
    """Put backticks around names that Python would misparse, such as `smoking.status`."""
    if term in columns:
        return f"`{term}`"
    known_names = {str(column).casefold() for column in columns}

    def quote_name(match: re.Match[str]) -> str:
        name = match[1]
        # Outside a function, formulaic reads any name, and names the column after it.
        in_function = term.count("(", 0, match.start()) > term.count(")", 0, match.start())
        return (
            _format_identifier(name)
            if in_function and name and name.casefold() in known_names
            else match[0]
        )

    return _QUOTED_OR_NAME.sub(quote_name, term)


def _find_column_names(factor: Factor) -> list[str]:
    """Return the columns that a factor reads. Raise `SyntaxError` for anything but arithmetic."""
    method = factor.eval_method.value
    if method != "python":
        return [factor.expr] if method == "lookup" else []
    aliases: dict[str, str] = {}
    tree = ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval")

    def visit_node(node: ast.AST) -> list[str]:
        if isinstance(node, ast.Name):
            return [aliases.get(node.id, node.id)]
        if isinstance(node, ast.Call) and ast.unparse(node.func) in _ALLOWED_FUNCTIONS:
            children: Iterable[ast.AST] = (*node.args, *node.keywords)
        elif isinstance(node, _ALLOWED_SYNTAX):
            children = ast.iter_child_nodes(node)
        else:
            raise SyntaxError(
                f"{ast.unparse(node)!r} is not arithmetic or one of "
                f"{', '.join(sorted(_ALLOWED_FUNCTIONS))}"
            )
        return [name for child in children for name in visit_node(child)]

    return visit_node(tree.body)
