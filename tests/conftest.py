pytest_plugins = ["modestack.testing.plugin", "pytester"]
