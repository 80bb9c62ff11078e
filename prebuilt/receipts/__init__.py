"""Receipts, and the rules that judge their figures."""
