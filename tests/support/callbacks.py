"""The base of the tests' own callbacks. scikit-learn has it from 1.9, and asks for it from 1.10."""

try:
    from sklearn.callback import FitCallback
except ImportError:
    FitCallback = object

__all__ = ["FitCallback"]
