"Packaging. The values live in settings.ini."

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(interpolation=None)
parser.read("settings.ini", encoding="utf-8")
config = parser["DEFAULT"]

setup(
    name=config["lib_name"],
    version=config["version"],
    description=config["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=config["author"],
    keywords=config["keywords"].split(),
    license="Apache-2.0",
    python_requires=f">={config['min_python']}",
    packages=find_packages(include=["trainlib", "trainlib.*"]),
    package_data={"trainlib": ["py.typed"]},
    install_requires=config["requirements"].split(),
    extras_require={k.removeprefix("extra_"): v.split() for k, v in config.items() if k.startswith("extra_")},
    classifiers=["Programming Language :: Python :: 3", "Framework :: Jupyter", "Typing :: Typed"],
)
