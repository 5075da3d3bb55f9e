"""The commands' options and printing, by subject. `edgecal.cli` gathers them."""
