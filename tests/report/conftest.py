from tests.plot.fixtures import betas_and_screen, simulated, study  # noqa: F401
