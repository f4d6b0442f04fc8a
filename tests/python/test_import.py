"""`import ottava` changes nothing in other libraries, and loads only what every use needs."""

import subprocess
import sys
import textwrap
import threading
import time

from ottava._torch.patches import after_import


def run(code):
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


def test_it_loads_little_and_patches_nothing():
    run("""
        import sys
        import torch
        from torch.nn.modules import module

        optimizer = sys.modules["torch.optim.optimizer"]

        def registered():
            return [
                len(table)
                for table in (
                    sys.meta_path,
                    optimizer._global_optimizer_pre_hooks,
                    optimizer._global_optimizer_post_hooks,
                    optimizer._foreach_supported_types,
                    module._global_parameter_registration_hooks,
                )
            ]

        before, modules = registered(), set(sys.modules)
        import ottava

        loaded = set(sys.modules) - modules
        assert registered() == before
        assert len(loaded) <= 200, len(loaded)
        assert not [name for name in loaded if name.startswith("torch")]
        features = "checking conversion distributed experts fused integrations optim tools"
        assert not loaded & {f"ottava.{name}" for name in features.split()}
        assert all(getattr(ottava, name) is not None for name in ottava.__all__)
    """)


def test_torchs_styles_are_adapted_from_the_first_layer_on_whenever_they_are_imported():
    is_adapted = "hasattr(ColwiseParallel._apply, '__wrapped__')"
    styles = "from torch.distributed.tensor.parallel import ColwiseParallel"
    layer = "ottava.Linear(1, 1)"
    run(f"{styles}; import ottava; assert not {is_adapted}; {layer}; assert {is_adapted}")
    run(f"import ottava; {layer}; {styles}; assert {is_adapted}")


def test_lazy_names_are_listed():
    run("""
        import ottava.distributed

        for package in (ottava, ottava.distributed):
            assert set(package.__all__) <= set(dir(package))
    """)


def test_a_wrapper_waits_for_another_threads_import(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("import time; time.sleep(0.3); READY = True")
    monkeypatch.syspath_prepend(tmp_path)
    thread, seen = threading.Thread(target=__import__, args=["slow_library"]), []
    thread.start()
    while "slow_library" not in sys.modules:
        time.sleep(0.001)
    after_import("slow_library", lambda module: seen.append(module.READY))
    thread.join()
    assert seen == [True]


def test_names_in_the_pickles_of_the_first_release_lead_to_their_classes():
    run("""
        import pickle

        for module, name in [
            ("summary", "Summary"), ("linear", "Linear"), ("delayed", "Watch"),
            ("train.model", "Block"), ("distributed.styles", "ColwiseParallel"),
        ]:
            assert pickle.loads(f"cottava.{module}\\n{name}\\n.".encode()).__name__ == name
        import ottava

        assert ottava.summary(ottava.Linear(1, 1)).layers
    """)
