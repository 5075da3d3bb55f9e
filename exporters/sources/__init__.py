"""Users' models, brought into one form."""
