"""Modules and functions built on Ascend's operators."""
