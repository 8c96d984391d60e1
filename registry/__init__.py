"""Operator and kernel records, dispatch modes, shared storage rules and plugin discovery."""
