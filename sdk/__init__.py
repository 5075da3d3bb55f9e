"""On the desktop: data sets, collection, fitting, metrics and reports."""
