"""Ozaki scheme II: wide products as int8 products of residues, recombined by the CRT."""
