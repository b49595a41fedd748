"""The catalogue of everything in `systems` and `products`. A new file or folder there needs no entry here."""

from importlib import import_module
from pkgutil import iter_modules

from h2scope import products, systems
from h2scope.catalogue import Catalogue

CATALOGUE = Catalogue(
    import_module(module.name).PRODUCT
    for package in (systems, products)
    for module in iter_modules(package.__path__, f"{package.__name__}.")
)
