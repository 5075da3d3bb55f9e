"""The regressor's choices and defaults. Nothing is imported, so that `--help` can state them."""

MODELS = ("krr", "svr", "gpr")
PAPER_FEATURE_SETS = ("moments", "quantiles", "best3")
FEATURE_SETS = (*PAPER_FEATURE_SETS, "rich", "select")

DEFAULT_MODEL = "krr"
DEFAULT_FEATURES = "rich"
DEFAULT_SUBSETS = 8
DEFAULT_BOOTSTRAP = 1000
DEFAULT_DOMAIN_IMAGES = 300
