"""An LSTM language model over text files, with the evaluation methods of Melis et al. 2018."""

from .task import LanguageModel

__all__ = ["LanguageModel"]
