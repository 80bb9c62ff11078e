"""Measures a recorded build on samples, and makes its receipts and their report."""
