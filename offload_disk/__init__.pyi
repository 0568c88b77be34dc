from .adapters import load_adapter as load_adapter
from .api import Offload as Offload
from .api import enable_group_offload as enable_group_offload
from .api import install as install
from .api import low_memory_loading as low_memory_loading
from .api import offload_of as offload_of
from .api import uninstall as uninstall
from .errors import OffloadError as OffloadError
