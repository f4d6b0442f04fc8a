"""`import ottava` changes nothing in other libraries, and loads only what every use needs."""

import subprocess
import sys
import textwrap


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
