"""Exports for TF Serving and CTranslate2."""
