"""Databases as each release wrote them. Every later release must open them whole."""
