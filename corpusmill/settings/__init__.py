"""The settings of params.yaml, each declared once. Every builder takes its model from here."""
