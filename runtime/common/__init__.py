"""What every part needs: files, outputs, reports, defaults and lazy imports."""
